/* The Fourier transform of a real signal of 2 * n samples, through a complex one of n points.
 *
 * The samples are read in pairs as complex numbers. `split_spectrum` then separates the spectra of
 * the even and the odd samples and joins them, and `merge_spectrum` undoes that.
 */
#include <stdint.h>

typedef struct {
    float re, im;
} complex_float;

static inline complex_float complex_sum(complex_float a, complex_float b)
{
    return (complex_float){a.re + b.re, a.im + b.im};
}

static inline complex_float complex_difference(complex_float a, complex_float b)
{
    return (complex_float){a.re - b.re, a.im - b.im};
}

static inline complex_float complex_product(complex_float a, complex_float b)
{
    return (complex_float){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

/* a * x + b * y */
static inline complex_float complex_blend(float a, complex_float x, float b, complex_float y)
{
    return (complex_float){a * x.re + b * y.re, a * x.im + b * y.im};
}

/* Element `at` of an array of floats in pairs. */
static inline complex_float load_complex(const float *array, int32_t at)
{
    return (complex_float){array[2 * at], array[2 * at + 1]};
}

static inline void store_complex(float *array, int32_t at, complex_float z)
{
    array[2 * at] = z.re;
    array[2 * at + 1] = z.im;
}

/* Two results that mirror each other: even - i * odd, and even + i * odd. */
static inline void mirrored(
    complex_float even, complex_float odd, complex_float *first, complex_float *second)
{
    *first = (complex_float){even.re + odd.im, even.im - odd.re};
    *second = (complex_float){even.re - odd.im, even.im + odd.re};
}

/* The transform of 2 to 5 points, in place. */
static inline void butterfly(int32_t radix, complex_float *z)
{
    const complex_float first = z[0], outer = complex_sum(z[1], z[radix - 1]);
    const complex_float gap = complex_difference(z[1], z[radix - 1]);
    if (radix == 2) {
        z[0] = complex_sum(first, z[1]);
        z[1] = complex_difference(first, z[1]);
    } else if (radix == 3) {
        const complex_float even = {first.re - 0.5f * outer.re, first.im - 0.5f * outer.im};
        z[0] = complex_sum(first, outer);
        mirrored(even, (complex_float){0.866025404f * gap.re, 0.866025404f * gap.im}, z + 1, z + 2);
    } else if (radix == 4) {
        const complex_float sum = complex_sum(first, z[2]);
        mirrored(complex_difference(first, z[2]), gap, z + 1, z + 3);
        z[0] = complex_sum(sum, outer);
        z[2] = complex_difference(sum, outer);
    } else {
        const float cos1 = 0.309016994f, cos2 = -0.809016994f; /* of one and two fifths of a turn */
        const float sin1 = 0.951056516f, sin2 = 0.587785252f;
        const complex_float inner = complex_sum(z[2], z[3]);
        const complex_float inner_gap = complex_difference(z[2], z[3]);
        z[0] = complex_sum(first, complex_sum(outer, inner));
        mirrored(complex_sum(first, complex_blend(cos1, outer, cos2, inner)),
            complex_blend(sin1, gap, sin2, inner_gap), z + 1, z + 4);
        mirrored(complex_sum(first, complex_blend(cos2, outer, cos1, inner)),
            complex_blend(sin2, gap, -sin1, inner_gap), z + 2, z + 3);
    }
}

typedef struct {
    int32_t points, stages;
    const uint8_t *radices;
    const float *twiddles; /* exp(-2 pi i t / points) for each t */
} fft_params;

/* Stockham's algorithm, which needs no reordering. The stages write to `output` and to `spare` in
 * turn, and the last one to `output`. */
static void complex_fft(const fft_params *p, const void *input, void *output, void *spare)
{
    const float *from = input;
    for (int32_t stage = 0, run = 1; stage < p->stages; run *= p->radices[stage++]) {
        const int32_t radix = p->radices[stage];
        int32_t legs_apart = run; /* points / radix, without a division */
        for (int32_t later = stage + 1; later < p->stages; later++) {
            legs_apart *= p->radices[later];
        }
        float *to = (p->stages - stage) & 1 ? output : spare;
        for (int32_t start = 0; start < legs_apart; start += run) {
            for (int32_t at = 0; at < run; at++) {
                complex_float z[5] = {{0.0f, 0.0f}};
                for (int32_t leg = 0; leg < radix; leg++) {
                    z[leg] = load_complex(from, start + at + leg * legs_apart);
                }
                butterfly(radix, z);
                for (int32_t leg = 0; leg < radix; leg++) {
                    if (leg > 0 && start > 0) {
                        z[leg] = complex_product(z[leg], load_complex(p->twiddles, leg * start));
                    }
                    store_complex(to, radix * start + at + leg * run, z[leg]);
                }
            }
        }
        from = to;
    }
}

/* Stands in for a routine that also takes twiddles in an order of its own. */
static void complex_fft_without_table(
    const fft_params *p, const void *input, void *output, void *spare, const void *table)
{
    (void)table;
    complex_fft(p, input, output, spare);
}

typedef struct {
    int32_t points;
    float factor; /* 1 / (2 * points), for the inverse */
} spectrum_params;

/* Bins k and points - k. `turns` holds -i * exp(-pi i k / points) / 2 for k up to points / 2. */
static inline void split_bins(const float *z, const float *turns, int32_t k, int32_t mirror,
    complex_float *low, complex_float *high)
{
    const complex_float a = load_complex(z, k), b = load_complex(z, mirror);
    const complex_float even = {0.5f * (a.re + b.re), 0.5f * (a.im - b.im)};
    const complex_float odd =
        complex_product((complex_float){a.re - b.re, a.im + b.im}, load_complex(turns, k));
    *low = complex_sum(even, odd);
    *high = (complex_float){even.re - odd.re, odd.im - even.im};
}

static void split_spectrum(
    const spectrum_params *p, const void *input, void *output, const void *turns)
{
    const int32_t points = p->points;
    const float *z = input;
    float *re = output, *im = re + points + 1;
    re[0] = z[0] + z[1];
    re[points] = z[0] - z[1];
    im[0] = im[points] = 0.0f;
    for (int32_t k = 1, mirror = points - 1; k <= mirror; k++, mirror--) {
        complex_float low, high;
        split_bins(z, turns, k, mirror, &low, &high);
        re[k] = low.re;
        im[k] = low.im;
        re[mirror] = high.re;
        im[mirror] = high.im;
    }
}

static void split_powers(const spectrum_params *p, const void *input, void *output, const void *turns)
{
    const int32_t points = p->points;
    const float *z = input, first = z[0] + z[1], last = z[0] - z[1];
    float *powers = output;
    powers[0] = first * first;
    powers[points] = last * last;
    for (int32_t k = 1, mirror = points - 1; k <= mirror; k++, mirror--) {
        complex_float low, high;
        split_bins(z, turns, k, mirror, &low, &high);
        powers[k] = low.re * low.re + low.im * low.im;
        powers[mirror] = high.re * high.re + high.im * high.im;
    }
}

/* The points come out scaled and in reverse, so that the forward transform inverts them. */
static void merge_spectrum(
    const spectrum_params *p, const void *input, void *output, const void *turns)
{
    const int32_t points = p->points;
    const float *re = input, *im = re + points + 1, factor = p->factor, twice = 2.0f * factor;
    store_complex(output, 0, (complex_float){factor * (re[0] + re[points]), factor * (re[0] - re[points])});
    for (int32_t k = 1, mirror = points - 1; k <= mirror; k++, mirror--) {
        const complex_float turn = load_complex(turns, k);
        const complex_float even = {factor * (re[k] + re[mirror]), factor * (im[k] - im[mirror])};
        const complex_float gap = {twice * (re[k] - re[mirror]), twice * (im[k] + im[mirror])};
        const complex_float odd = complex_product(gap, (complex_float){turn.re, -turn.im});
        store_complex(output, mirror, complex_sum(even, odd));
        store_complex(output, k, (complex_float){even.re - odd.re, odd.im - even.im});
    }
}
