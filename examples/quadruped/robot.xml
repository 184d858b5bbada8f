<!-- A sprawling robot of 4 kg. Each leg swings and lifts, under position control. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint armature="0.01" damping="0.1"/>
    <!-- Only the feet and the trunk touch anything, and only the floor. -->
    <geom type="capsule" size="0.018" mass="0.15" contype="0" conaffinity="0" rgba="0.3 0.3 0.35 1"/>
    <position kp="25" kv="0.6" forcerange="-6 6"/>
    <default class="foot">
      <geom type="sphere" size="0.025" mass="0.05" contype="1" rgba="0.9 0.5 0.1 1"/>
    </default>
  </default>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" width="64" height="64" rgb1="0.8 0.8 0.8" rgb2="0.6 0.65 0.7"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>
  <worldbody>
    <light pos="0 0 5" directional="true"/>
    <geom type="plane" size="0 0 1" conaffinity="1" material="tiles" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.22">
      <freejoint/>
      <camera name="follow" mode="trackcom" pos="0 -1.4 0.8" xyaxes="1 0 0 0 0.5 0.87"/>
      <geom type="box" size="0.18 0.08 0.035" mass="2.6" contype="1" rgba="0.2 0.45 0.8 1"/>
      <body name="front_left" pos="0.16 0.08 0">
        <joint name="front_left_swing" axis="0 0 -1" range="-0.8 0.8"/>
        <geom fromto="0 0 0 0.03 0.08 0"/>
        <body pos="0.03 0.08 0">
          <joint name="front_left_lift" axis="1 0 0" range="-0.7 0.7"/>
          <geom fromto="0 0 0 0 0.12 -0.14"/>
          <geom class="foot" pos="0 0.12 -0.14"/>
        </body>
      </body>
      <body name="front_right" pos="0.16 -0.08 0">
        <joint name="front_right_swing" axis="0 0 1" range="-0.8 0.8"/>
        <geom fromto="0 0 0 0.03 -0.08 0"/>
        <body pos="0.03 -0.08 0">
          <joint name="front_right_lift" axis="-1 0 0" range="-0.7 0.7"/>
          <geom fromto="0 0 0 0 -0.12 -0.14"/>
          <geom class="foot" pos="0 -0.12 -0.14"/>
        </body>
      </body>
      <body name="rear_left" pos="-0.16 0.08 0">
        <joint name="rear_left_swing" axis="0 0 -1" range="-0.8 0.8"/>
        <geom fromto="0 0 0 -0.03 0.08 0"/>
        <body pos="-0.03 0.08 0">
          <joint name="rear_left_lift" axis="1 0 0" range="-0.7 0.7"/>
          <geom fromto="0 0 0 0 0.12 -0.14"/>
          <geom class="foot" pos="0 0.12 -0.14"/>
        </body>
      </body>
      <body name="rear_right" pos="-0.16 -0.08 0">
        <joint name="rear_right_swing" axis="0 0 1" range="-0.8 0.8"/>
        <geom fromto="0 0 0 -0.03 -0.08 0"/>
        <body pos="-0.03 -0.08 0">
          <joint name="rear_right_lift" axis="-1 0 0" range="-0.7 0.7"/>
          <geom fromto="0 0 0 0 -0.12 -0.14"/>
          <geom class="foot" pos="0 -0.12 -0.14"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="front_left_swing"/>
    <position joint="front_left_lift"/>
    <position joint="front_right_swing"/>
    <position joint="front_right_lift"/>
    <position joint="rear_left_swing"/>
    <position joint="rear_left_lift"/>
    <position joint="rear_right_swing"/>
    <position joint="rear_right_lift"/>
  </actuator>
</mujoco>
