# GCC builds the product. Clang serves the fuzzers, and gets none of the clones for wide vectors.
set(OLDEST_GNU 16)
set(OLDEST_Clang 22)
foreach(language C CXX)
  set(family ${CMAKE_${language}_COMPILER_ID})
  set(version ${CMAKE_${language}_COMPILER_VERSION})
  if(NOT OLDEST_${family} OR version VERSION_LESS OLDEST_${family})
    message(FATAL_ERROR "varinv needs GCC ${OLDEST_GNU} or later, and ${CMAKE_${language}_COMPILER} is ${family} ${version}. "
                        "Name the compilers in CC and CXX, and use a new build folder.")
  endif()
  set(CMAKE_${language}_STANDARD 23)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
endforeach()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
