overlong: 1.0
