grouped_gemm = None
