/* Float convolutions, linear layers and products of matrices. */
#include <stdint.h>

#include "window.h"

/* The weights lie in blocks of `block` output channels, each [row][column][group_depth][channel].
 * Blocks start afresh after every `span` channels, so the last one of a span may be narrower. */
typedef struct {
    window_plan window;
    int32_t channels;
    int32_t group_depth;    /* input channels per group */
    int32_t group_channels; /* output channels per group */
    int32_t block, span;
    int32_t int8_weights;
} float_convolution_params;

/* The sum over one channel's window. Its weights lie `width` apart. */
#define SUM_WINDOW(weight_type)                                                      \
    for (int32_t row = 0; row < split->rows; row++) {                                \
        int32_t tap = first + (split->first_weight + row * split->row_weights) * width; \
        for (int32_t run = 0; run < split->runs; run++) {                            \
            int32_t at = row * split->row_stride + run * split->run_stride;          \
            for (int32_t left = split->length; left > 0; left--) {                   \
                sum += x[at] * (float)((const weight_type *)weights)[tap];           \
                at += split->step;                                                   \
                tap += width;                                                        \
            }                                                                        \
        }                                                                            \
    }

/* `terms` holds each channel's bias and then, for int8 weights, each channel's scale. */
static void convolve_floats(const float_convolution_params *p, const void *input, void *output,
    const void *weights, const void *terms)
{
    const int32_t filter = p->window.rows.kernel * p->window.columns.kernel * p->group_depth;
    const float *bias = terms, *scales = bias + p->channels;
    float *to = output;
    for (window_place place = {0}; locate_window(&p->window, &place); place.column++) {
        const window_runs runs = split_into_runs(&p->window, p->group_depth, &place);
        const window_runs *split = &runs;
        const float *x = (const float *)input + place.start;
        int32_t group_end = p->group_channels, span_end = 0, block_start = 0, width = 0;
        for (int32_t channel = 0; channel < p->channels; channel++) {
            if (channel == group_end) {
                group_end += p->group_channels;
                x += p->group_depth;
            }
            if (channel == block_start + width) {
                span_end += channel == span_end ? p->span : 0;
                block_start = channel;
                width = span_end - channel < p->block ? span_end - channel : p->block;
            }
            const int32_t first = block_start * filter + channel - block_start;
            float sum = 0.0f;
            if (p->int8_weights) {
                SUM_WINDOW(int8_t)
                sum *= scales[channel];
            } else {
                SUM_WINDOW(float)
            }
            *to++ = sum + bias[channel];
        }
    }
}

/* Stands in for a routine that also takes a table of its borders. */
static void convolve_floats_without_table(const float_convolution_params *p, const void *input,
    void *output, const void *weights, const void *terms, const void *table)
{
    (void)table;
    convolve_floats(p, input, output, weights, terms);
}

typedef struct {
    int32_t batch, rows, depth, columns; /* [batch][rows][depth] times [batch][depth][columns] */
} float_matmul_params;

static void multiply_float_matrices(
    const float_matmul_params *p, const void *a, void *output, const void *b)
{
    const int32_t depth = p->depth, columns = p->columns;
    const float *left = a, *right = b;
    float *to = output;
    for (int32_t matrix = 0; matrix < p->batch; matrix++, right += depth * columns) {
        for (int32_t row = 0; row < p->rows; row++, left += depth) {
            for (int32_t column = 0; column < columns; column++) {
                float sum = 0.0f;
                for (int32_t k = 0, at = column; k < depth; k++, at += columns) {
                    sum += left[k] * right[at];
                }
                *to++ = sum;
            }
        }
    }
}

/* A matrix whose every row is zero outside of one short band, as a bank of mel filters is. */
typedef struct {
    int32_t rows, depth, channels; /* [rows][depth] gives [rows][channels] */
    int32_t weight_count;
    const int32_t *bands; /* per channel: its first input, and how many it reads */
    const float *weights; /* per channel: its bias, and its band */
} band_params;

static void multiply_by_bands(const band_params *p, const void *input, void *output)
{
    const float *row = input;
    float *to = output;
    for (int32_t left = p->rows; left > 0; left--, row += p->depth) {
        const float *weights = p->weights;
        for (const int32_t *band = p->bands, *end = band + 2 * p->channels; band != end; band += 2) {
            const float bias = *weights++;
            float sum = 0.0f;
            for (const float *x = row + band[0], *stop = x + band[1]; x != stop;) {
                sum += *x++ * *weights++;
            }
            *to++ = sum + bias;
        }
    }
}
