# The readers whose libraries are slow to load: HDF5 alone depends on thirty others. Each is a module that the library
# opens on first use. A module links the few objects that it needs from the library's own.
add_library(varinv_parts STATIC EXCLUDE_FROM_ALL $<TARGET_OBJECTS:varinv_objects>)
target_link_libraries(varinv_parts PUBLIC varinv_objects)

# add_reader(NAME PKG_CONFIG_PACKAGE...) builds the sources modules/NAME*.c.
function(add_reader name)
  pkg_check_modules(${name} REQUIRED IMPORTED_TARGET ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS src/io/formats/modules/${name}*.c)
  add_library(read_${name} MODULE ${sources})
  target_link_libraries(read_${name} PRIVATE varinv_parts PkgConfig::${name})
  target_link_options(read_${name} PRIVATE LINKER:--as-needed,--exclude-libs,ALL,--no-undefined)
  set_target_properties(read_${name} PROPERTIES OUTPUT_NAME varinv-${name}-${PROJECT_VERSION} C_VISIBILITY_PRESET hidden)
  find_libraries_in(read_${name})
  set(MODULES ${MODULES} read_${name} PARENT_SCOPE)
endfunction()

add_reader(npz libzip)
add_reader(xlsx libzip expat)
add_reader(mat73 hdf5-serial)
add_reader(tiff libtiff-4>=4.5 expat)
