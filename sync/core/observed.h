/* Notices a change of weights that went around tailgate, as slime's do. */
#pragma once

#include "sync/core/updater.h"

/* Call it whenever the fleet has changed. It records the change once every engine shows the new version. */
void observed_check(struct updater *updater);
