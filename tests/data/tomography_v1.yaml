format_version: 1
diameter: 8.0
obstruction: 0.15
lenslets: 14
r0: 0.14
outer_scale: 25
layers:
  - {height: 0, weight: 0.55}
  - {height: 1500, weight: 0.15}
  - {height: 5000, weight: 0.1}
  - {height: 11000, weight: 0.2}
stars:
  - {x: 18, y: 18, height: 9e4, noise: 0.03}
  - {x: -18, y: 18, height: 9e4, noise: 0.03}
  - {x: -18, y: -18, height: 9e4, noise: 0.03}
  - {x: 18, y: -18, height: 9e4, noise: 0.03}
  - {x: 35, y: 5, noise: 0.05, lenslets: 7}
  - {x: -10, y: -40, noise: 0.05, lenslets: 7}
targets:
  - [0, 0]
  - [20, 0]
  - [-15, 25]
  - [-30, -10]
  - [10, -30]
