maskl_test(api maskl::maskl)
