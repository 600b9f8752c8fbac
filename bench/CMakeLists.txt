# GSL is linked without its own CBLAS, so that it runs on the same OpenBLAS as varinv.
find_library(GSL_LIBRARY gsl REQUIRED)
add_library(solvers MODULE solvers.c)
target_link_libraries(solvers PRIVATE varinv -Wl,--no-as-needed PkgConfig::LIBRARIES ${GSL_LIBRARY} m)

add_library(simulator MODULE simulator.c)
target_link_libraries(simulator PRIVATE varinv_objects)
