cmake_minimum_required(VERSION 3.19)
project(llama_main LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No C++ compiler for this platform: llama-main will use the slower stock runtime.")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# The wheel's libraries lie in pip's temporary build folder now, so no search path is kept: native.py loads them first.
set(CMAKE_SKIP_RPATH ON)

find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('executorch.version').origin, end='')"
  OUTPUT_VARIABLE version_file COMMAND_ERROR_IS_FATAL ANY)
get_filename_component(executorch "${version_file}" DIRECTORY)

include(compute.cmake)

file(GLOB host_sources CONFIGURE_DEPENDS host/*.cpp)
nanobind_add_module(_host NOMINSIZE module.cpp ${host_sources})
target_include_directories(_host SYSTEM PRIVATE "${executorch}/include"
                                                "${executorch}/include/executorch/runtime/core/portable_type/c10")
target_compile_definitions(_host PRIVATE C10_USING_CUSTOM_GENERATED_MACROS ET_EVENT_TRACER_ENABLED ET_USE_THREADPOOL)
target_link_libraries(_host PRIVATE compute "${executorch}/lib/libexecutorch${CMAKE_SHARED_LIBRARY_SUFFIX}"
                                    "${executorch}/lib/libexecutorch_threadpool${CMAKE_SHARED_LIBRARY_SUFFIX}")
install(TARGETS _host DESTINATION runner/runtime)
