# The toolchain for a Cortex-M4 with an FPU.
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_SYSTEM_PROCESSOR arm)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)

set(core "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard")
set(CMAKE_C_FLAGS_INIT "${core} -ffunction-sections -fdata-sections")
set(CMAKE_ASM_FLAGS_INIT "${core}")
