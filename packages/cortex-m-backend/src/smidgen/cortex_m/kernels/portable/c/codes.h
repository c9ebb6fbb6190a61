/* Reading and writing the codes of int8 and int16 tensors. */
#ifndef SMIDGEN_CODES_H
#define SMIDGEN_CODES_H

#include <stdint.h>

/* How a tensor holds its numbers. Only outputs use the bounds. */
typedef struct {
    int16_t wide; /* int16 rather than int8 */
    int16_t zero_point;
    int16_t low;
    int16_t high;
} code_format;

static inline int32_t load_code(const void *tensor, int32_t at, code_format format)
{
    return format.wide ? ((const int16_t *)tensor)[at] : ((const int8_t *)tensor)[at];
}

static inline int32_t load_centered(const void *tensor, int32_t at, code_format format)
{
    return load_code(tensor, at, format) - format.zero_point;
}

static inline void store_code(void *tensor, int32_t at, int32_t code, code_format format)
{
    if (format.wide) {
        ((int16_t *)tensor)[at] = (int16_t)code;
    } else {
        ((int8_t *)tensor)[at] = (int8_t)code;
    }
}

/* Adds the zero point and saturates. */
static inline void store_centered(void *tensor, int32_t at, int32_t centered, code_format format)
{
    const int32_t code = centered + format.zero_point;
    const int32_t floored = code < format.low ? format.low : code;
    store_code(tensor, at, floored > format.high ? format.high : floored, format);
}

#endif
