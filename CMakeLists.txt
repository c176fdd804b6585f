cmake_minimum_required(VERSION 3.18)
project(baton LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# A fused multiply-add happens only where the source asks for one, so equal sums give equal bits.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall)
include_directories(csrc)

option(BATON_SELF_CHECK "Build the native checks in place of the Python module" OFF)
option(BATON_EMULATE "Emulate AVX-512 with SIMDe, for the native checks" OFF)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp csrc/operations/*.cpp)
file(GLOB bindings CONFIGURE_DEPENDS csrc/*module.cpp csrc/operations/*module.cpp)
list(REMOVE_ITEM sources ${bindings})
add_library(core OBJECT ${sources})  # a static library would drop the operations, which only register themselves
find_package(Threads REQUIRED)
target_link_libraries(core PUBLIC Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels/table.cpp csrc/kernels/matmul_table.cpp)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE
    BATON_ISA_HEADER="isa/${name}.h" BATON_ISA_NAME="${name}" BATON_ISA_TABLE=${name}_kernels
    BATON_ISA_MATRIX_TABLE=${name}_matrix_kernels)
  target_sources(core INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2_flags})
  if(BATON_EMULATE)
    add_compile_definitions(BATON_EMULATE)
    add_instruction_set(avx512 ${avx2_flags} -Wno-psabi)
  else()
    add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512vnni
      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # GCC 12 warns about its own AVX-512 headers
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

if(BATON_SELF_CHECK)
  foreach(check kernels matrices thread_pool)
    add_executable(check_${check} tests/native/check_${check}.cpp)
  endforeach()
  target_link_libraries(check_kernels core)
  target_link_libraries(check_matrices core)
  target_sources(check_thread_pool PRIVATE csrc/thread_pool.cpp)
  target_link_libraries(check_thread_pool Threads::Threads)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core NB_STATIC ${bindings})
  target_link_libraries(_core PRIVATE core)
  install(TARGETS _core LIBRARY DESTINATION baton/backends/cpu)
endif()
