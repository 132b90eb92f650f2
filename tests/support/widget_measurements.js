// Returns the font size in screen pixels and the WCAG contrast ratio of each visible text in the element `root`.
(root) => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const computeLuminance = (colors) => {
    for (const color of ["white", ...colors]) {
      context.fillStyle = color;
      context.fillRect(0, 0, 1, 1);
    }
    const linearize = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...context.getImageData(0, 0, 1, 1).data].map((byte) => linearize(byte / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const listBackgrounds = (element) => (element ? [...listBackgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : []);
  const hasText = (element) => element.matches("input") || [...element.childNodes].some((child) => child.data?.trim());
  const elements = [...root.querySelectorAll(":not(title)")].filter((element) => hasText(element) && element.checkVisibility());
  return elements.map((element) => {
    const style = getComputedStyle(element);
    const isSvg = element instanceof SVGElement;
    const box = isSvg && element.parentElement.querySelector(":scope > rect");
    const backgrounds = [...listBackgrounds(element), ...(box ? [getComputedStyle(box).fill] : [])];
    const [background, foreground] = [computeLuminance(backgrounds), computeLuminance([...backgrounds, isSvg ? style.fill : style.color])];
    const scale = isSvg ? Math.hypot(element.getScreenCTM().a, element.getScreenCTM().b) : 1;
    const contrast = (Math.max(background, foreground) + 0.05) / (Math.min(background, foreground) + 0.05);
    return { text: element.textContent, size: parseFloat(style.fontSize) * scale, contrast, background };
  });
};
