/* The histograms of /metrics. */
#pragma once

#include "dispatch/daemon.h"

void histogram_add(struct histogram *histogram, double seconds);
