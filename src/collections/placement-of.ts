import { isMoving } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { collectionType } from '../protocol/collection-types';
import { Draining } from './draining';
import { Moving } from './moving';
import type { Placement } from './placement';
import { Sharded } from './sharded';

const placements = new WeakMap<Layout, Placement>();

function makePlacement(layout: Layout): Placement {
  const { manifest } = layout;
  const type = collectionType(manifest.type)!;
  if (!isMoving(manifest)) return new Sharded(layout, manifest.home!, type);
  return manifest.drains
    ? new Draining(layout, manifest.target.id, type)
    : new Moving(layout, manifest, type);
}

/** The placement of a layout that is not plain. All calls that go by one layout share it, and so share their checks. */
export function placementOf(layout: Layout): Placement {
  let placement = placements.get(layout);
  if (!placement) {
    placement = makePlacement(layout);
    placements.set(layout, placement);
  }
  return placement;
}
