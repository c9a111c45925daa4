import { formatBytes, sum } from '../../quantities';
import { type Markup, markup } from './html';

export interface Tile {
  readonly label: string;
  readonly bytes: number;
  readonly isMarked?: boolean;
}

interface Box {
  readonly left: number;
  readonly top: number;
  readonly width: number;
  readonly height: number;
}

/** The box of the whole treemap. Its proportions must match those of `.treemap` in the style in html.ts. */
const WHOLE: Box = { left: 0, top: 0, width: 12, height: 5 };
/** A tile must be bigger than this to show its label. */
const LABEL = { width: 0.7, height: 0.4 };

function bytesOf(tiles: Tile[]): number {
  return sum(tiles.map(({ bytes }) => bytes));
}

/**
 * Divides two or more tiles into two runs, keeping their order, so that the sizes of the runs are as equal as possible.
 */
function halve(tiles: Tile[]): [Tile[], Tile[]] {
  const half = bytesOf(tiles) / 2;
  let count = 1;
  let taken = tiles[0]!.bytes;
  while (count < tiles.length - 1 && taken + tiles[count]!.bytes / 2 < half) {
    taken += tiles[count]!.bytes;
    count++;
  }
  return [tiles.slice(0, count), tiles.slice(count)];
}

/** Cuts a box across its longer side, so that the first part has `share` of it. */
function cut(box: Box, share: number): [Box, Box] {
  const { left, top, width, height } = box;
  if (width >= height) {
    return [
      { ...box, width: width * share },
      { ...box, left: left + width * share, width: width * (1 - share) },
    ];
  }
  return [
    { ...box, height: height * share },
    { ...box, top: top + height * share, height: height * (1 - share) },
  ];
}

function percent(part: number, whole: number): string {
  return `${((part * 100) / whole).toFixed(3)}%`;
}

function drawTile({ label, bytes, isMarked }: Tile, { left, top, width, height }: Box): Markup {
  const size = formatBytes(bytes);
  const style = [
    `left:${percent(left, WHOLE.width)}`,
    `top:${percent(top, WHOLE.height)}`,
    `width:${percent(width, WHOLE.width)}`,
    `height:${percent(height, WHOLE.height)}`,
  ].join(';');
  const hasRoom = width > LABEL.width && height > LABEL.height;
  const text = hasRoom && markup`<span>${label}<br>${size}</span>`;
  return markup`<div class="tile ${isMarked && 'marked'}" title="${label}: ${size}" style="${style}">${text}</div>`;
}

/** Halves the tiles and cuts the box in proportion, again and again, until each tile has a box. */
function drawInto(tiles: Tile[], box: Box): Markup[] {
  if (tiles.length <= 1) return tiles.map((tile) => drawTile(tile, box));
  const [firstTiles, secondTiles] = halve(tiles);
  const [firstBox, secondBox] = cut(box, bytesOf(firstTiles) / bytesOf(tiles));
  return [...drawInto(firstTiles, firstBox), ...drawInto(secondTiles, secondBox)];
}

/** A rectangle in which each tile's area shows its bytes. */
export function treemap(tiles: Tile[]): Markup {
  const biggestFirst = tiles.filter(({ bytes }) => bytes > 0).sort((a, b) => b.bytes - a.bytes);
  return markup`<div class="treemap">${drawInto(biggestFirst, WHOLE)}</div>`;
}
