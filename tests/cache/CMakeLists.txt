maskl_test(cache maskl_cache)
