/* Two models in one firmware. They never run at the same time, so they share one arena. */
#include <string.h>

#include "board.h"
#include "sine.h"
#include "stripes.h"

static union {
    STRIPES_ARENA_ALIGNED uint8_t stripes[STRIPES_ARENA_BYTES];
    SINE_ARENA_ALIGNED uint8_t sine[SINE_ARENA_BYTES];
} arena;

/* The pixels go straight into the arena, as a camera's DMA would write them. */
static const char *classify_stripe(int first, int step)
{
    uint8_t *pixels = stripes_input_0(&arena);
    memset(pixels, 30, STRIPES_INPUT_0_BYTES);
    for (int i = 0; i < 8; i++) pixels[first + i * step] = 210;

    stripes_run(&arena);
    const int8_t *scores = stripes_output_0(&arena);
    return scores[0] > scores[1] ? "horizontal\n" : "vertical\n";
}

static float estimate_sine(float angle)
{
    sine_input_0(&arena)[0] = sine_quantize_input_0(angle);
    sine_run(&arena);
    return sine_dequantize_output_0(sine_output_0(&arena)[0]);
}

int main(void)
{
    if (stripes_self_test(&arena) != 0 || sine_self_test(&arena) != 0) {
        print("a self-test FAILED\n");
        return 1;
    }
    print("both self-tests passed\n");

    print("a bright row is ");
    print(classify_stripe(3 * 8, 1));
    print("a bright column is ");
    print(classify_stripe(5, 8));

    for (int angle = -2; angle <= 2; angle++) {
        print("1000 sin(");
        print_number(angle);
        print(") is about ");
        print_number((int)(1000 * estimate_sine((float)angle)));
        print("\n");
    }
    return 0;
}
