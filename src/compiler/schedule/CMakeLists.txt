maskl_layer(schedule maskl_passes)
