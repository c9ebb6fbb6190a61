/* From floats to codes and back. Each rounds one product, so every target gives the same bits. */
#include <stdint.h>

#include "codes.h"
#include "float_bits.h"

/* The codes may share their bytes with the floats. */
typedef union SMIDGEN_MAY_ALIAS {
    float real;
    int32_t whole;
    int16_t codes[2];
} shared_float;

typedef struct {
    int32_t count;
    float factor;
    code_format codes;
} conversion_params;

static void quantize_floats(const conversion_params *p, const void *input, void *output)
{
    const conversion_params k = *p; /* a copy, which no store to the output can change */
    const float shifter = 12582912.0f; /* floats near this are whole numbers */
    for (int32_t i = 0; i < k.count; i++) {
        const float steps = as_rounded(((const shared_float *)input)[i].real * k.factor);
        int32_t centered = 0;
        if (magnitude_bits(steps) < float_bits(65536.0f)) {
            centered = (int32_t)float_bits(steps + shifter) - (int32_t)float_bits(shifter);
        } else if (!float_is_nan(steps)) {
            centered = has_minus_sign(steps) ? -65536 : 65536;
        }
        store_centered(output, i, centered, k.codes);
    }
}

static void quantize_to_int32(const conversion_params *p, const void *input, void *output)
{
    const float factor = p->factor;
    const float whole_from = 8388608.0f; /* floats of this magnitude have no fraction */
    for (int32_t i = 0, count = p->count; i < count; i++) {
        const float steps = as_rounded(((const shared_float *)input)[i].real * factor);
        const float size = has_minus_sign(steps) ? -steps : steps;
        int32_t code = 0;
        if (magnitude_bits(steps) < float_bits(whole_from)) {
            code = (int32_t)(float_bits(size + whole_from) - float_bits(whole_from));
            code = has_minus_sign(steps) ? -code : code;
        } else if (magnitude_bits(steps) < float_bits(2147483648.0f)) {
            code = (int32_t)steps;
        } else if (!float_is_nan(steps)) {
            code = has_minus_sign(steps) ? INT32_MIN : INT32_MAX;
        }
        ((shared_float *)output)[i].whole = code;
    }
}

/* The body of a kernel that turns elements of this type into floats. */
#define DEQUANTIZE(type)                                                    \
    const float factor = p->factor;                                         \
    const int32_t zero_point = p->codes.zero_point;                         \
    for (int32_t i = 0, count = p->count; i < count; i++) {                 \
        const int32_t centered = ((const type *)input)[i] - zero_point;     \
        ((shared_float *)output)[i].real = (float)centered * factor;             \
    }

static void dequantize_int8(const conversion_params *p, const void *input, void *output)
{
    DEQUANTIZE(int8_t)
}

static void dequantize_uint8(const conversion_params *p, const void *input, void *output)
{
    DEQUANTIZE(uint8_t)
}

static void dequantize_int16(const conversion_params *p, const void *input, void *output)
{
    DEQUANTIZE(int16_t)
}

static void dequantize_int32(const conversion_params *p, const void *input, void *output)
{
    DEQUANTIZE(int32_t)
}

static void truncate_floats(const conversion_params *p, const void *input, void *output)
{
    for (int32_t i = 0, count = p->count; i < count; i++) {
        const float x = ((const shared_float *)input)[i].real;
        int32_t whole = 0;
        if (magnitude_bits(x) < float_bits(2147483648.0f)) {
            whole = (int32_t)x;
        } else if (!float_is_nan(x)) {
            whole = has_minus_sign(x) ? -INT32_MAX : INT32_MAX;
        }
        ((int32_t *)output)[i] = whole;
    }
}
