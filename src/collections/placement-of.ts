import { isMoving } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { collectionType } from '../protocol/collection-types';
import { Moving } from './moving';
import type { Placement } from './placement';
import { Sharded } from './sharded';

const placements = new WeakMap<Layout, Placement>();

/** The placement of a layout that is not plain. All calls that go by one layout share it, and so share their checks. */
export function placementOf(layout: Layout): Placement {
  let placement = placements.get(layout);
  if (!placement) {
    const { manifest } = layout;
    const type = collectionType(manifest.type)!;
    placement = isMoving(manifest)
      ? new Moving(layout, manifest, type)
      : new Sharded(layout, manifest.home!, type);
    placements.set(layout, placement);
  }
  return placement;
}
