#include <stdint.h>
#include <string.h>

/* Moves a tensor into or out of the NPU's scratch, which may overlap it. */
static void transfer_tensor(const void *from, void *to, int32_t bytes)
{
    memmove(to, from, (size_t)bytes);
}
