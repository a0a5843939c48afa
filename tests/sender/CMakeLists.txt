# The stand-ins are compiled against the real headers. Python loads them too, so they go without AddressSanitizer.
foreach(name cuda nccl)
    add_library(stand_in_${name} SHARED stand_in_${name}.c)
    target_include_directories(stand_in_${name} PUBLIC ${PROJECT_SOURCE_DIR})
    target_link_libraries(stand_in_${name} PUBLIC gpu_headers Threads::Threads)
    target_compile_options(stand_in_${name} PRIVATE -fno-sanitize=all)
    target_link_options(stand_in_${name} PRIVATE -fno-sanitize=all LINKER:-Bsymbolic) # torch loads the real ones
endforeach()
target_sources(stand_in_nccl PRIVATE stand_in_nccl_unused.c)
target_link_libraries(stand_in_nccl PRIVATE stand_in_cuda)

foreach(name push_tensors staging_speed)
    add_executable(${name} ${name}.c)
    target_link_libraries(${name} PRIVATE core stand_in_cuda)
    add_dependencies(${name} stand_in_nccl)
endforeach()
