# $MARK
#
# Built by itself, this makes the examples. After add_subdirectory, link your own target with $NAME.
cmake_minimum_required(VERSION 3.13)
project($NAME C)
find_package(Threads REQUIRED)

add_library($NAME STATIC $NAME.o)
set_target_properties($NAME PROPERTIES LINKER_LANGUAGE C)
target_include_directories($NAME INTERFACE "$${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries($NAME INTERFACE Threads::Threads m $${CMAKE_DL_LIBS})

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  configure_file($NAME.weights $NAME.weights COPYONLY)
  add_executable(example example.c)
  target_link_libraries(example $NAME)
  include(CheckLanguage)
  check_language(CXX)
  if(CMAKE_CXX_COMPILER)
    enable_language(CXX)
    add_executable(example_cpp example.cpp)
    target_compile_features(example_cpp PRIVATE cxx_std_11)
    target_link_libraries(example_cpp $NAME)
  endif()
endif()
