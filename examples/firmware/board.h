/* What the application needs from its board. To use another, replace board.c and board.ld. */
#ifndef BOARD_H
#define BOARD_H

void print(const char *text);
void print_number(int number);

#endif
