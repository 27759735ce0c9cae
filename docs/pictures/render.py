"""Render the tutorial's prediction with ParaView's own interpreter, which needs a display:

pvbatch docs/pictures/render.py examples/river/predicted.vtu
"""

import sys
from pathlib import Path

from paraview import simple

mesh = simple.OpenDataFile(sys.argv[1])
view = simple.GetActiveViewOrCreate("RenderView")
view.ViewSize, view.OrientationAxesVisibility, view.CameraParallelProjection = [800, 300], 0, 1
shown = simple.Show(mesh, view)
shown.SetRepresentationType("Surface With Edges")
simple.ColorBy(shown, ("POINTS", "concentration"))
shown.RescaleTransferFunctionToDataRange()
shown.SetScalarBarVisibility(view, True)
bar = simple.GetScalarBar(simple.GetColorTransferFunction("concentration"), view)
bar.ScalarBarLength, bar.AddRangeLabels = 0.8, 0
simple.Render(view)
view.CameraPosition, view.CameraFocalPoint = [57, 10, 200], [57, 10, 0]
view.CameraParallelScale = 23
simple.SaveScreenshot(str(Path(__file__).with_name("paraview.jpg")), view, Quality=80)
