maskl_test(limits maskl::maskl)
