# The part that needs LibTorch. runtime/ is the part that does not.
find_package(Torch REQUIRED)
set(BALLAST_TORCH ${Torch_VERSION_MAJOR}_${Torch_VERSION_MINOR} PARENT_SCOPE)

add_subdirectory(engine)
add_subdirectory(models)
add_subdirectory(run)
