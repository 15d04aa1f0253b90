maskl_test(core maskl_core)
