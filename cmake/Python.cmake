# What a wheel holds beside the Python source. It can hold no symbolic links, so the library has no version.
find_package(Python REQUIRED COMPONENTS Interpreter)
set_property(TARGET varinv PROPERTY VERSION)
set_property(TARGET varinv PROPERTY SOVERSION)
find_libraries_in(varinv_cli $ORIGIN)

set(HEADERS varinv.h study.h io.h)
list(TRANSFORM HEADERS PREPEND ${PROJECT_SOURCE_DIR}/include/varinv/)
set(SCRIPT ${PROJECT_SOURCE_DIR}/python/build_ffi.py)
add_custom_command(OUTPUT _ffi.py COMMAND Python::Interpreter ${SCRIPT} _ffi.py ${HEADERS} DEPENDS ${SCRIPT} ${HEADERS})
add_custom_target(ffi ALL DEPENDS _ffi.py)

install(TARGETS varinv varinv_cli ${MODULES} DESTINATION varinv/lib)
install(FILES ${PROJECT_BINARY_DIR}/_ffi.py DESTINATION varinv)
install(FILES python/_varinv_command.py DESTINATION .)
