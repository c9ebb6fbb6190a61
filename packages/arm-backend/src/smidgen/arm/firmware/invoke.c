#include <stddef.h>
#include <stdint.h>

/* The Ethos-U core driver: its own header if that is on the include path, else its prototypes. */
#if __has_include("ethosu_driver.h")
# include "ethosu_driver.h"
#else
struct ethosu_driver;
struct ethosu_driver *ethosu_reserve_driver(void);
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, int command_bytes,
                     uint64_t *bases, const size_t *sizes, int regions, void *user_argument);
void ethosu_release_driver(struct ethosu_driver *driver);
#endif

/* Runs one command stream to its end. The fast scratch follows the scratch in `memory`. */
static int invoke_npu(const void *commands, int command_bytes, const void *weights,
                      size_t weight_bytes, void *memory, size_t scratch_bytes, size_t fast_offset,
                      size_t fast_bytes)
{
    const uintptr_t scratch = (uintptr_t)memory;
    if (scratch % 16 != 0) return -4;
    /* Not const: a driver that was given fast memory of its own replaces the last base. */
    uint64_t bases[] = {(uintptr_t)weights, scratch, scratch + fast_offset};
    const size_t sizes[] = {weight_bytes, scratch_bytes, fast_bytes};

#ifdef ETHOSU_MULTI_VARIANT
    /* This driver reserves an NPU that suits the commands by itself. */
    const int status = ethosu_invoke_v3(NULL, commands, command_bytes, bases, sizes, 3, NULL);
#else
    struct ethosu_driver *driver = ethosu_reserve_driver();
    if (driver == NULL) return -3;
    const int status = ethosu_invoke_v3(driver, commands, command_bytes, bases, sizes, 3, NULL);
    ethosu_release_driver(driver);
#endif
    return status == 0 ? 0 : -2;
}
