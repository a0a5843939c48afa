# The sender loads into trainers, so it links neither jemalloc nor the daemon.
include(CheckIncludeFiles)
include(GNUInstallDirs)

option(TAILGATE_NCCL "Build the NCCL broadcast, if the CUDA and NCCL headers are found" ON)
set(cuda_homes ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda /opt/cuda)
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h HINTS ${cuda_homes} PATH_SUFFIXES include)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_HOME ${cuda_homes} PATH_SUFFIXES include)
if(TAILGATE_NCCL AND CUDA_INCLUDE_DIR AND NCCL_INCLUDE_DIR)
    if(NOT GPU_HEADERS_COMPILE)
        unset(GPU_HEADERS_COMPILE CACHE) # they may have been installed since the last look
    endif()
    set(CMAKE_REQUIRED_INCLUDES ${NCCL_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
    check_include_files("cuda_runtime_api.h;nccl.h" GPU_HEADERS_COMPILE)
else()
    set(GPU_HEADERS_COMPILE OFF)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
if(GPU_HEADERS_COMPILE)
    add_library(gpu_headers INTERFACE)
    target_include_directories(gpu_headers SYSTEM INTERFACE ${NCCL_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
    list(FILTER sources EXCLUDE REGEX "/gpu_absent\\.c$")
else()
    message(NOTICE "tailgate: building without the CUDA and NCCL headers, so weights can be pushed only as files")
    list(FILTER sources EXCLUDE REGEX "/(gpu|group|kept_groups|stager|transfer|broadcast|rounds)\\.c$")
endif()

# What the sender takes from the other folders, compiled again to be position-independent.
set(borrowed base/base64.c base/buf.c base/json/json.c base/json/scan.c base/json/simd.c base/json/write.c base/log.c
             base/map.c base/settings.c base/str.c base/util.c net/files.c net/host.c net/http_chunks.c
             net/http_message.c net/http_reader.c net/url.c)
list(TRANSFORM borrowed PREPEND ${PROJECT_SOURCE_DIR}/)

add_library(sender_objects OBJECT ${sources})
add_library(tailgate_sender SHARED ${borrowed})
if(TAILGATE_SANITIZE)
    # Python cannot load a library that has AddressSanitizer or ThreadSanitizer. The copy in the command has them.
    target_sources(tailgate_sender PRIVATE ${sources})
    target_compile_options(tailgate_sender PRIVATE -fno-sanitize=address,thread)
    target_link_options(tailgate_sender PRIVATE -fno-sanitize=address,thread)
else()
    target_sources(tailgate_sender PRIVATE $<TARGET_OBJECTS:sender_objects>)
endif()
foreach(target sender_objects tailgate_sender)
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
    target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
    target_link_libraries(${target} PRIVATE $<TARGET_NAME_IF_EXISTS:gpu_headers>)
    target_compile_definitions(${target} PRIVATE XXH_INLINE_ALL) # one library fewer to load
endforeach()

target_sources(core PRIVATE $<TARGET_OBJECTS:sender_objects>)
target_link_libraries(core PUBLIC ${CMAKE_DL_LIBS})

# It is never unloaded, since a thread that is stuck inside NCCL outlives its sender.
target_link_libraries(tailgate_sender PRIVATE ${HTTP_PARSER} Threads::Threads ${CMAKE_DL_LIBS} m)
target_link_options(tailgate_sender PRIVATE LINKER:-z,nodelete LINKER:--as-needed LINKER:--exclude-libs,ALL)
set_target_properties(tailgate_sender PROPERTIES SOVERSION 1 PUBLIC_HEADER tailgate_sender.h
                                                 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS tailgate_sender)
