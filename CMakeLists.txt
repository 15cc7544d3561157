# Builds the native kernels: a plain shared library that needs neither Python's headers nor jaxlib's.
cmake_minimum_required(VERSION 3.18)
project(ntkbatch LANGUAGES NONE)

option(NTKBATCH_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(sources "${CMAKE_CURRENT_SOURCE_DIR}/ntkbatch/_backends/native/src")
set(cuda_sources "${CMAKE_CURRENT_SOURCE_DIR}/ntkbatch/_backends/cuda/src")

if(SKBUILD AND NOT NTKBATCH_REQUIRE_NATIVE)
  # An installation must succeed without the kernels, so it builds them as a project of their own.
  # What went wrong is installed in their place, for the package to report.
  set(tree "${CMAKE_CURRENT_BINARY_DIR}/native")
  foreach(name CMAKE_MAKE_PROGRAM CMAKE_CXX_COMPILER CMAKE_CXX_FLAGS CMAKE_TOOLCHAIN_FILE
               CMAKE_OSX_ARCHITECTURES CMAKE_OSX_DEPLOYMENT_TARGET)
    if(${name})
      list(APPEND settings "-D${name}=${${name}}")
    endif()
  endforeach()
  set(fault "no working C++17 compiler was found")
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_SOURCE_DIR}" -B "${tree}"
            -G "${CMAKE_GENERATOR}" ${settings}
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(NOT failed)
    set(fault "the C++ compiler failed")
    execute_process(
      COMMAND "${CMAKE_COMMAND}" --build "${tree}" --config Release --parallel 4
      RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  endif()
  if(failed)
    message(WARNING "Installing without the native kernels: ${fault}.\n${log}")
    file(WRITE "${tree}/build_failure.txt" "${fault}\n${log}")
    install(FILES "${tree}/build_failure.txt" DESTINATION ntkbatch/_backends/native)
  else()
    install(FILES "${tree}/libntkbatch.so" DESTINATION ntkbatch/_backends/native)
  endif()
  return()
endif()

enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "The native kernels need GCC or Clang.")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Identical examples must cancel exactly, so only the multiply-adds written as such are fused.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
# The wheel is manylinux2014, so the library may ask the system for nothing newer.
add_compile_options(-fno-sized-deallocation -include "${sources}/old_glibc.h")
if(NTKBATCH_SANITIZE)
  add_compile_definitions(NTKBATCH_SANITIZE)
  add_compile_options(-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
else()
  add_compile_options(-O2)
endif()

find_package(Threads REQUIRED)
# The host's part of the CUDA backend is plain C++. Its kernels are compiled at their first use.
add_library(ntkbatch MODULE "${sources}/handler.cc" "${cuda_sources}/handler.cc")
set_target_properties(ntkbatch PROPERTIES
  PREFIX lib SUFFIX .so LIBRARY_OUTPUT_DIRECTORY "$<1:${CMAKE_CURRENT_BINARY_DIR}>")
target_link_libraries(ntkbatch PRIVATE Threads::Threads)
install(TARGETS ntkbatch DESTINATION ntkbatch/_backends/native)

# Wider instructions are confined to these objects, which run only if the processor has them.
function(add_kernels name)
  string(TOUPPER ${name} macro)
  add_library(${name} OBJECT "${sources}/kernels.cc")
  target_compile_definitions(${name} PRIVATE NTKBATCH_${macro} NTKBATCH_KERNELS=kernels_${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(ntkbatch PRIVATE ${name})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef is_x86)
check_cxx_symbol_exists(__aarch64__ cstddef is_arm)
if((is_x86 OR is_arm) AND NOT NTKBATCH_SANITIZE)
  add_kernels(baseline -O1)  # Hardly any processor is left to run it, and this compiles faster.
else()
  add_kernels(baseline)
endif()
if(is_x86)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512dq -mfma)
  target_compile_definitions(ntkbatch PRIVATE NTKBATCH_X86)
elseif(is_arm)
  add_kernels(neon)
  target_compile_definitions(ntkbatch PRIVATE NTKBATCH_NEON)
endif()
