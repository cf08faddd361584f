"""What training needs of its host: process groups, threads and CUDA graphs."""
