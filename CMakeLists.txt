cmake_minimum_required(VERSION 3.18)
project(tailrl_kernels LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "tailrl_kernels needs a C++ compiler, GCC or clang, and found none that works. "
                      "Get one with `apt install g++`, `dnf install gcc-c++` or "
                      "`conda install -c conda-forge cxx-compiler`, or name yours in CXX.")
endif()
enable_language(CXX)

option(TAILRL_WERROR "Treat compiler warnings as errors" OFF)
option(TAILRL_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(TAILRL_EMULATE_AVX512 "For tests: build the 512-bit kernels from AVX2 instructions" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimization would mix code that was compiled for different instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "tailrl_kernels needs the headers of Python 3.10 or later. Get them with "
                      "`apt install python3-dev` or `dnf install python3-devel`.")
endif()
find_package(pybind11 CONFIG REQUIRED)

foreach(constants limits rounding)
  set(path ${CMAKE_CURRENT_SOURCE_DIR}/tailrl_kernels/_core/${constants}.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(STRINGS ${path} definitions REGEX "^(LARGEST_FLOAT[0-9]+|ROUNDING_[A-Z0-9_]+) = ")
  list(TRANSFORM definitions REPLACE "^([A-Z0-9_]+) = ([^ ]+).*" "TAILRL_\\1=\\2")
  add_compile_definitions(${definitions})
endforeach()

# Fused multiply-add is off so that a sum has the same bits wherever it is inlined: ties rely on it.
add_compile_options(-Wall -Wextra -Wshadow -Wno-psabi -fopenmp-simd
                    -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(TAILRL_WERROR)
  add_compile_options(-Werror)
endif()
if(TAILRL_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
pybind11_add_module(_C ${sources})
target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS})  # No OpenMP library: see csrc/openmp.h.

file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS csrc/simd/*.cpp)
function(add_instruction_set name vector_bytes)
  add_library(${name} OBJECT ${simd_sources})
  target_compile_definitions(${name} PRIVATE TAILRL_ISA=${name} TAILRL_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_C PRIVATE ${name})
endfunction()

add_instruction_set(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_C PRIVATE TAILRL_X86)
  add_instruction_set(avx2 32 -mavx2)
  if(TAILRL_EMULATE_AVX512)
    target_compile_definitions(_C PRIVATE TAILRL_EMULATE_AVX512)
    add_instruction_set(avx512 64 -mavx2)
  else()
    add_instruction_set(avx512 64 -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  endif()
endif()
