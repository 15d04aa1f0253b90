maskl_layer(passes maskl_ir)
