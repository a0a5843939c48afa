# The seeded simulation of faults in weight syncs.
