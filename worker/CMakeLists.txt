find_package(Torch REQUIRED)

add_subdirectory(device)
add_subdirectory(parallel)
add_subdirectory(data)
add_subdirectory(train)
add_subdirectory(membership)
add_subdirectory(run)
add_subdirectory(models)
