

x
ÿÿÿÿÿÿÿÿÿ*
model
input.0xº

model.onnxxy
y
model.output.0