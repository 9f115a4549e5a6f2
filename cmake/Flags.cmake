# What all of the project's own code is compiled with.
add_library(weightwire_flags INTERFACE)
target_include_directories(weightwire_flags INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/kernels)

set(host_flags -Wall -Wextra -Wno-missing-field-initializers)
set(cuda_flags -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC 12 and 13 report these inside libstdc++'s strings and optionals.
  list(APPEND host_flags -Wno-restrict -Wno-maybe-uninitialized)
endif()
if(WEIGHTWIRE_WERROR)
  list(APPEND host_flags -Werror)
  list(APPEND cuda_flags -Werror=all-warnings -Xcompiler=-Werror)
endif()
if(WEIGHTWIRE_SANITIZE)
  list(APPEND host_flags -fsanitize=${WEIGHTWIRE_SANITIZE} -fno-sanitize-recover=all -g1)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND host_flags -Wno-tsan)  # about Asio's fences
  endif()
  add_link_options(-fsanitize=${WEIGHTWIRE_SANITIZE})
endif()
target_compile_options(weightwire_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
