// Numbers as people read them.

export const whole = (number) => Math.round(number).toLocaleString("en");

export const rate = (number) => (number > 0 && number < 100 ? number.toFixed(1) : whole(number));

export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

export const span = (least, most) => (least === most ? `${least}` : `${least}–${most}`);

export function bytes(number) {
  return number < 2 ** 30 ? `${whole(number / 2 ** 20)} MiB` : `${rate(number / 2 ** 30)} GiB`;
}

export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
