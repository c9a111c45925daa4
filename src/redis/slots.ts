import type { Bytes } from './bytes';

export const SLOT_COUNT = 16_384;

// CRC-16/XMODEM. The cluster-key-slot package is not used: it misplaces keys such as a{}b{c}.
const CRC_TABLE = Uint16Array.from({ length: 256 }, (_, byte) => {
  let crc = byte << 8;
  for (let bit = 0; bit < 8; bit++) crc = crc & 0x8000 ? (crc << 1) ^ 0x1021 : crc << 1;
  return crc;
});

function slotOfTag(tag: string): number {
  let crc = 0;
  for (let i = 0; i < tag.length; i++) crc = ((crc & 0xff) << 8) ^ CRC_TABLE[(crc >> 8) ^ tag.charCodeAt(i)]!;
  return crc % SLOT_COUNT;
}

/** The part of a key that a cluster hashes in place of the whole, if it has one. */
export function hashTag(key: Bytes): string | undefined {
  const open = key.indexOf('{');
  const close = open < 0 ? -1 : key.indexOf('}', open);
  return close > open + 1 ? key.slice(open + 1, close) : undefined;
}

export function slotOf(key: Bytes): number {
  return slotOfTag(hashTag(key) ?? key);
}

const tags = new Int32Array(SLOT_COUNT).fill(-1);
let nextCandidate = 0;

/** The smallest whole number whose decimal digits hash to `slot`. Part of the stored format. */
export function tagFor(slot: number): number {
  while (tags[slot]! < 0) {
    const reached = slotOfTag(String(nextCandidate));
    if (tags[reached]! < 0) tags[reached] = nextCandidate;
    nextCandidate++;
  }
  return tags[slot]!;
}
