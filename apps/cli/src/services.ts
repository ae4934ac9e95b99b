// The one file that imports other apps. Each is loaded only when its command runs.
export const decoder = () => import('../../decoder/src');
export const apply = () => import('../../apply/src');
export const archiver = () => import('../../archiver/src');
export const fanout = () => import('../../fanout/src');
export const monitor = () => import('../../monitor/src');
