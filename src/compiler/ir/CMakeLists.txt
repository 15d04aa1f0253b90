maskl_layer(ir maskl_core)
