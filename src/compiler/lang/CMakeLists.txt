maskl_layer(lang maskl_ir)
maskl_embed(maskl_lang embedded_grammar ${PROJECT_SOURCE_DIR}/grammar *.maskl)
