maskl_test(attention attention_cases)
