/* From a camera's frame to an image. Weights sum to 256, so one word holds two sums of bytes. */
#include <stdint.h>

#define EVEN_BYTES 0x00FF00FFu

typedef struct {
    int32_t rows, row_bytes;  /* of the frame */
    int32_t columns, taps;    /* of the result, and how many pixels of the frame each one reads */
    int32_t channels;         /* of the result */
    int32_t mixes;            /* whether a channel depends on more than one component */
    int32_t colors[3][4];     /* for each channel: the factors of three components, and an offset */
    const uint16_t *schedule; /* for each column: its first pixel, and then its weights */
} columns_params;

static inline uint8_t mixed_channel(const int32_t *color, int32_t a, int32_t b, int32_t c)
{
    const int32_t sum = color[0] * a + color[1] * b + color[2] * c + color[3];
    return (uint8_t)(sum < 0 ? 0 : sum >= 255 << 16 ? 255 : sum >> 16);
}

/* The body of a kernel. For each tap, `add` adds `weight` times the pixel at `from`: its first
 * component to the upper half of `outer`, its second to `middle` and its third to the lower half.
 * `k` is a copy, which no store to the output can change. */
#define SCALE_COLUMNS(pixel_bytes, middle_shift, add)                                            \
    const columns_params k = *p;                                                                 \
    const uint8_t *row = input;                                                                  \
    uint8_t *to = output;                                                                        \
    for (int32_t left = k.rows; left > 0; left--, row += k.row_bytes) {                          \
        const uint16_t *next = k.schedule, *const last = next + k.columns * (k.taps + 1);        \
        while (next != last) {                                                                   \
            const uint8_t *from = row + (pixel_bytes) * *next++;                                 \
            const uint16_t *const end = next + k.taps;                                           \
            uint32_t outer = 0, middle = 0;                                                      \
            do {                                                                                 \
                const uint32_t weight = *next++;                                                 \
                add;                                                                             \
                from += (pixel_bytes);                                                           \
            } while (next != end);                                                               \
            const int32_t a = (int32_t)(outer >> 16), b = (int32_t)(middle >> (middle_shift));   \
            const int32_t c = (int32_t)(outer & 0xFFFF);                                         \
            if (k.mixes) {                                                                       \
                for (int32_t channel = 0; channel < k.channels; channel++) {                     \
                    *to++ = mixed_channel(k.colors[channel], a, b, c);                           \
                }                                                                                \
            } else {                                                                             \
                to[0] = (uint8_t)((a * k.colors[0][0] + 0x8000) >> 16);                          \
                to[1] = (uint8_t)((b * k.colors[1][1] + 0x8000) >> 16);                          \
                to[2] = (uint8_t)((c * k.colors[2][2] + 0x8000) >> 16);                          \
                to += 3;                                                                         \
            }                                                                                    \
        }                                                                                        \
    }

/* Red goes to the upper half and blue stays in the lower. Green is left where it is, 5 bits up. */
#define ADD_RGB565(low, high)                                    \
    const uint32_t pixel = from[low] | (uint32_t)from[high] << 8; \
    outer += weight * ((pixel | pixel << 5) & 0x1F001F);         \
    middle += weight * (pixel & 0x7E0)

static void scale_rgb565(const columns_params *p, const void *input, void *output)
{
    SCALE_COLUMNS(2, 5, ADD_RGB565(0, 1))
}

static void scale_rgb565be(const columns_params *p, const void *input, void *output)
{
    SCALE_COLUMNS(2, 5, ADD_RGB565(1, 0))
}

#define ADD_RGB888                                         \
    outer += weight * ((uint32_t)from[0] << 16 | from[2]); \
    middle += weight * from[1]

static void scale_rgb888(const columns_params *p, const void *input, void *output)
{
    SCALE_COLUMNS(3, 0, ADD_RGB888)
}

/* Two pixels share their U and V. */
#define ADD_YUYV                                           \
    const uint8_t *const pair = from - ((from - row) & 2); \
    outer += weight * ((uint32_t)from[0] << 16 | pair[3]); \
    middle += weight * pair[1]

static void scale_yuyv(const columns_params *p, const void *input, void *output)
{
    SCALE_COLUMNS(2, 0, ADD_YUYV)
}

/* For grey frames, and for the Y of a YUYV frame. Each channel of the result gets the same. */
static void scale_brightness(
    const columns_params *p, const void *input, void *output, int32_t pixel_bytes)
{
    const int32_t taps = p->taps, channels = p->channels;
    const uint16_t *const last = p->schedule + p->columns * (taps + 1);
    const uint8_t *row = input;
    uint8_t *to = output;
    for (int32_t left = p->rows; left > 0; left--, row += p->row_bytes) {
        for (const uint16_t *next = p->schedule; next != last;) {
            const uint8_t *from = row + pixel_bytes * *next++;
            const uint16_t *const end = next + taps;
            uint32_t sum = 128;
            do {
                sum += (uint32_t)*next++ * *from;
                from += pixel_bytes;
            } while (next != end);
            *to++ = (uint8_t)(sum >> 8);
            if (channels == 3) {
                to[0] = to[1] = (uint8_t)(sum >> 8);
                to += 2;
            }
        }
    }
}

typedef struct {
    int32_t height, row_bytes; /* of the input */
    int32_t rows, taps;        /* of the result, and how many of the input each one reads */
    int32_t period, stride, before;
    const uint16_t *offsets; /* for each row of a period */
} rows_params;

/* Four bytes of an image at a time. */
typedef union SMIDGEN_MAY_ALIAS {
    uint32_t bits;
    uint8_t bytes[4];
} image_word;

/* One row of the result, from `taps` rows of the input. */
static inline void blend_rows(
    const uint8_t *from, const int16_t *weights, int32_t taps, uint8_t *to, int32_t row_bytes)
{
    const int16_t *const end = weights + taps;
    if (row_bytes % 4 != 0) {
        for (const uint8_t *const last = to + row_bytes; to != last; from++) {
            uint32_t sum = 128;
            for (int32_t tap = 0; tap < taps; tap++) {
                sum += (uint32_t)weights[tap] * from[tap * row_bytes];
            }
            *to++ = (uint8_t)(sum >> 8);
        }
        return;
    }
    for (const uint8_t *const last = to + row_bytes; to != last; from += 4, to += 4) {
        uint32_t even = 0x800080, odd = 0x800080;
        const uint8_t *above = from;
        const int16_t *weight = weights;
        do {
            const uint32_t word = ((const image_word *)(const void *)above)->bits;
            even += (uint32_t)*weight * (word & EVEN_BYTES);
            odd += (uint32_t)*weight * (word >> 8 & EVEN_BYTES);
            above += row_bytes;
        } while (++weight != end);
        ((image_word *)(void *)to)->bits = (even >> 8 & EVEN_BYTES) | (odd & ~EVEN_BYTES);
    }
}

static void scale_rows(const rows_params *p, const void *input, const void *weights, void *output)
{
    const int16_t *own = weights;
    uint8_t *to = output;
    int32_t period_start = -p->before, phase = 0;
    for (int32_t left = p->rows; left > 0; left--, own += p->taps, to += p->row_bytes) {
        const int32_t start = period_start + p->offsets[phase];
        const int32_t first = start < 0 ? 0 : start;
        const int32_t stop = start + p->taps < p->height ? start + p->taps : p->height;
        const uint8_t *from = (const uint8_t *)input + first * p->row_bytes;
        blend_rows(from, own + (first - start), stop - first, to, p->row_bytes);
        if (++phase == p->period) {
            phase = 0;
            period_start += p->stride;
        }
    }
}
