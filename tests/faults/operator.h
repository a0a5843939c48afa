/* The operator, who changes the fleet through /tailgate/v1/replicas and restarts engines. */
#pragma once

/* These are mishaps, and each picks its own engine. */
void operator_add(void);
void operator_drain(void);
void operator_remove(void);
void operator_remove_and_add(void);
void operator_replace(void);
void operator_unfence(void);

/* Changes the fleet again and again, until the faults stop. */
void operator_churn(void *unused);

void operator_restart_stuck(void);
void operator_restore_fleet(void);

/* Wakes and resumes the engines, as docs/trainers.md advises when a trainer has died. */
void operator_resume(void);
