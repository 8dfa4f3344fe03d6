# A RAPIDS machine: conda env create -f environment.yml, in this folder.
name: gpuad
channels:
  - rapidsai
  - conda-forge
dependencies:
  - python=3.14
  - cuml=26.10
  - cupy>=14.3
  # CUDA 13, as is the torch that pip adds. It needs driver 580 or newer.
  - cuda-version>=13.0,<=13.3
  - pip
  - pip:
      - --editable .[dev]
