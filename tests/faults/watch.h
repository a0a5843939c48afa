/* The checks that hold at every moment, and those that hold at the end. */
#pragma once

void watch(void);
void watch_the_end(void);
void watch_reset(void);
