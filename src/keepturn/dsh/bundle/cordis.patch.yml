- insert:
    - id: keepturn
      name: keepturn
