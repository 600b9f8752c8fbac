# Where programs look for their libraries.

# Some linkers write RPATH, which every dependency then searches too, and which LD_LIBRARY_PATH cannot override.
add_link_options(LINKER:--enable-new-dtags)

# A command's libraries lie beside it in the build folder, and in lib once installed.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR} OUTPUT_VARIABLE LIB_FROM_BIN)
set(COMMAND_PATHS $ORIGIN/${LIB_FROM_BIN} $ORIGIN)

# A target has the same paths built as installed. Otherwise CMake pads them with an empty entry, which means the
# current folder.
function(find_libraries_in target)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${ARGN}" INSTALL_RPATH_USE_LINK_PATH ON
                                             BUILD_WITH_INSTALL_RPATH ON)
endfunction()
