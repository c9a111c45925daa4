import { neutralize } from '../../redis/quoting';

/** HTML that is safe as it is. Anything else that goes into a `markup` template is escaped. */
export class Markup {
  constructor(readonly text: string) {}
}

/** False, null and undefined give nothing, so that a part can be put in as `condition && part`. */
type Content = Markup | string | number | false | null | undefined | readonly Content[];

function render(content: Content): string {
  if (content instanceof Markup) return content.text;
  if (Array.isArray(content)) return content.map(render).join('');
  if (typeof content !== 'string' && typeof content !== 'number') return '';
  return neutralize(String(content)).replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

export function markup(parts: TemplateStringsArray, ...contents: Content[]): Markup {
  return new Markup(parts.map((part, index) => part + render(contents[index])).join(''));
}

const STYLE = `
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5d6879; --line: #d9dee6; --bar: #4472b8; --mark: #c2501e; --paper: #fff; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --faint: #9aa5b5; --line: #363e4b; --paper: #171b22; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.1rem; margin-top: 2rem; } h3 { font-size: .95rem; margin: 0 0 .4rem; overflow-wrap: anywhere; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .7rem; border-bottom: 1px solid var(--line); text-align: left; } th { color: var(--faint); font-weight: 500; }
td:first-child { overflow-wrap: anywhere; min-width: 7rem; } .number { text-align: right; white-space: nowrap; }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(19rem, 1fr)); gap: 1.5rem 2.5rem; margin: 1.5rem 0; }
.bars { display: grid; grid-template-columns: auto 1fr auto; gap: .25rem .6rem; align-items: center; font-size: .85rem; }
.bar { height: .9rem; min-width: 1px; background: var(--bar); } .marked { background: var(--mark); }
.treemap { position: relative; aspect-ratio: 12 / 5; }
.tile { position: absolute; box-sizing: border-box; overflow: hidden; border: 1px solid var(--paper); background: var(--bar); color: #fff; font-size: .8rem; line-height: 1.25; overflow-wrap: anywhere; }
.tile.marked { background: var(--mark); font-weight: 600; min-width: 6px; min-height: 6px; z-index: 1; }
.tile span { display: block; padding: .3rem .4rem; }`;

/** A whole page, which loads nothing and runs no script. */
export function page(title: string, body: Content): string {
  return markup`<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>${title}</title><style>${new Markup(STYLE)}</style></head>
<body><h1>${title}</h1>${body}</body></html>
`.text;
}

export function htmlTable([header, ...rows]: readonly (readonly string[])[]): Markup {
  const isNumber = header!.map(
    (_, column) => column > 0 && rows.every((row) => /^[-+\d]|^$/.test(row[column]!)),
  );
  const classOf = (column: number): string => (isNumber[column] ? 'number' : '');
  const headings = header!.map((cell, column) => markup`<th class="${classOf(column)}">${cell}</th>`);
  const body = rows.map((row) => {
    const cells = row.map((cell, column) => markup`<td class="${classOf(column)}">${cell}</td>`);
    return markup`<tr>${cells}</tr>\n`;
  });
  return markup`<div class="scroll"><table><tr>${headings}</tr>\n${body}</table></div>`;
}

export interface Bar {
  readonly label: string;
  readonly value: number | null;
  readonly isMarked?: boolean;
}

export function barChart(title: string, bars: readonly Bar[], format: (value: number) => string): Markup {
  const longest = Math.max(Number.MIN_VALUE, ...bars.map(({ value }) => value ?? 0));
  const row = ({ label, value, isMarked }: Bar): Markup => {
    const percent = (((value ?? 0) * 100) / longest).toFixed(1);
    const bar =
      value !== null && markup`<div class="bar ${isMarked && 'marked'}" style="width:${percent}%"></div>`;
    const figure = value === null ? 'not measured' : format(value);
    return markup`<span>${label}</span><div>${bar}</div><span class="number">${figure}</span>`;
  };
  return markup`<section><h3>${title}</h3><div class="bars">${bars.map(row)}</div></section>`;
}
