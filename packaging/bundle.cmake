# Run while the wheel is installed: copies in each library that BINARY and SENDER need, but for the C and C++ runtimes.
cmake_policy(VERSION 3.18)
set(folder ${CMAKE_INSTALL_PREFIX}/tailgate/native/lib)
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${BINARY} LIBRARIES ${SENDER} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld[-0-9]" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
find_program(DPKG_QUERY dpkg-query)

foreach(library IN LISTS libraries)
    get_filename_component(name ${library} NAME)
    get_filename_component(file ${library} REALPATH)
    configure_file(${file} ${folder}/${name} COPYONLY)

    # Their licences ask that the notice travels with them.
    set(owner "")
    if(DPKG_QUERY)
        get_filename_component(real_name ${file} NAME)
        execute_process(COMMAND ${DPKG_QUERY} --search "*/${real_name}" OUTPUT_VARIABLE owner ERROR_QUIET)
        string(REGEX MATCH "^[^:]+" owner "${owner}")
    endif()
    if(EXISTS "/usr/share/doc/${owner}/copyright")
        configure_file(/usr/share/doc/${owner}/copyright ${folder}/${name}.copyright COPYONLY)
    else()
        message(NOTICE "tailgate: add the licence of ${name} before you pass this wheel on")
    endif()
endforeach()
